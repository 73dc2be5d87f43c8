"""What the import contracts cannot see, since they count imports that only annotations use."""

import subprocess
import sys


def test_the_text_layer_does_not_load_torch():
    code = "import sys, inproc_llm.chat.processor\nprint('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"
