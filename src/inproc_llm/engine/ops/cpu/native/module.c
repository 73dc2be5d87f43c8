/* The Python module. It takes raw pointers, so it does not link to torch, and keeps no state. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

/* A speculator replays two stages for each of up to 64 draft tokens. */
#define MAX_PROGRAMS 128
static const char CAPSULE_NAME[] = "inproc_llm.thread_pool";

static const Kernel *kernels_for(const char *name) {
#ifdef HAS_AVX512_KERNELS
    int avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bf16") &&
                 __builtin_cpu_supports("avx512vnni");
    if (avx512 && !strcmp(name, "avx512")) return avx512_kernels;
#endif
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && !strcmp(name, "avx2")) return avx2_kernels;
#endif
    return strcmp(name, "portable") ? NULL : portable_kernels;
}

static PyObject *kernels(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    PyObject *table = PyDict_New();
    for (const Kernel *kernel = kernels_for(name); table && kernel && kernel->name; kernel++) {
        PyObject *entry = Py_BuildValue("Ks", (unsigned long long)kernel, kernel->signature);
        if (!entry || PyDict_SetItemString(table, kernel->name, entry)) Py_CLEAR(table);
        Py_XDECREF(entry);
    }
    return table;
}

static void free_thread_pool(PyObject *capsule) {
    pool_free(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
}

static PyObject *new_thread_pool(PyObject *module, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "a pool needs a thread");
    ThreadPool *pool = pool_new(threads);
    if (!pool) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(pool, CAPSULE_NAME, free_thread_pool);
    if (!capsule) pool_free(pool);
    return capsule;
}

/* Calls end to end: each is a pointer to a Kernel, and then its arguments. */
typedef struct {
    const char *calls;
    Py_ssize_t size;
    long long rows;
} Program;

static void run_program(ThreadPool *pool, Program program) {
    const char *call = program.calls;
    while (program.rows > 0 && call < program.calls + program.size && !pool_fault(pool)) {
        const Kernel *kernel = *(const Kernel *const *)call;
        kernel->run(pool, call + 8, program.rows);
        call += 8 * (1 + strlen(kernel->signature));
    }
}

static PyObject *run(PyObject *module, PyObject *args) {
    PyObject *capsule, *pairs;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyTuple_Type, &pairs)) return NULL;
    ThreadPool *pool = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (!pool) return NULL;
    Program programs[MAX_PROGRAMS];
    Py_ssize_t count = PyTuple_Size(pairs);
    if (count > MAX_PROGRAMS) return PyErr_Format(PyExc_ValueError, "too many programs");
    for (Py_ssize_t n = 0; n < count; n++) {
        Program *program = programs + n;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, n), "y#L", &program->calls, &program->size,
                              &program->rows))
            return NULL;
    }
    Fault fault;
    Py_BEGIN_ALLOW_THREADS
    pool_enter(pool);
    for (Py_ssize_t n = 0; n < count; n++) run_program(pool, programs[n]);
    fault = pool_leave(pool);
    Py_END_ALLOW_THREADS
    if (fault == FAULT_MEMORY) return PyErr_NoMemory();
    if (fault) return PyErr_Format(PyExc_IndexError, "a token, row or page is out of range");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"kernels", kernels, METH_VARARGS, NULL},
    {"new_thread_pool", new_thread_pool, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
