"""What to tell someone who gives an option or a setting under another library's name.

The names are vLLM's, SGLang's, transformers', llama.cpp's and OpenAI's. The nearest spelling often
means something else, so it is suggested only for what looks like a slip of the fingers.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from .errors import InvalidRequestError

_TYPO_SIMILARITY = 0.85
_NONE = "There is no equivalent."
_NOT_NEEDED = "It is not needed: leave it out."

# Each key holds the names that share a hint.
_OPTIONS = {
    "max_new_tokens max_output_tokens n_predict num_predict": "Use max_tokens.",
    "max_length": "Use max_tokens, which counts the reply without the prompt.",
    "min_new_tokens": "Use min_tokens.",
    "min_length": "Use min_tokens, which counts the reply without the prompt.",
    "num_return_sequences": "Use n.",
    "do_sample": "Give a temperature: 0 is greedy.",
    "repeat_penalty": "Use repetition_penalty.",
    "random_seed sampling_seed generator": "Use seed.",
    "stop_strings stop_sequences stop_words": "Use stop.",
    "eos_token_id": "Use stop_token_ids, which adds to the model's own end tokens.",
    "stopping_criteria": "Use stop, stop_token_ids or timeout, or leave a stream's loop.",
    "include_stop_str_in_output no_stop_trim": "Use include_stop.",
    "max_time": "Use timeout, which raises TimeoutError when it runs out.",
    "logits_processor custom_logit_processor": (
        "Use logits_processors, a list of functions f(output_ids, logits)."
    ),
    "prefix_allowed_tokens_fn": (
        "Use allowed_token_ids, regex, grammar or one_of, or else logits_processors."
    ),
    "suppress_tokens": "Use logit_bias={token_id: -math.inf}.",
    "bad_words_ids": "Use bad_words, which takes strings, not ids.",
    "sequence_bias": "For single tokens, use logit_bias. To ban longer ones, use bad_words.",
    "force_words_ids constraints structural_tag": f"{_NONE} regex and grammar bind the answer.",
    "output_scores": "Use logprobs=k with logprobs_mode='processed'.",
    "logprob_start_len": "Use prompt_logprobs, which covers the whole prompt.",
    "logprob_token_ids token_ids_logprob": f"{_NONE} `score` gives the logprobs of given tokens.",
    "output_logits return_logprob top_logprobs_num": (
        "Use logprobs=k, for each token's logprob and its k likeliest alternatives."
    ),
    "output_hidden_states return_hidden_states": "Use hidden_states=[layers].",
    "echo": f"{_NONE} For the prompt's logprobs, use prompt_logprobs.",
    "best_of": f"{_NONE} Ask for n samples with logprobs=0, and choose among reply.choices.",
    "num_beams use_beam_search beam_width num_beam_groups length_penalty early_stopping "
    "diversity_penalty": "There is no beam search. For several samples, use n.",
    "no_repeat_ngram_size": f"{_NONE} repetition_penalty and frequency_penalty lessen repeats.",
    "typical_p top_a top_h epsilon_cutoff eta_cutoff penalty_alpha mirostat_mode tfs_z": (
        f"{_NONE} The filters are top_p, top_k and min_p."
    ),
    "guided_json json_schema schema text_format response_model": "Use response_format.",
    "guided_regex": "Use regex.",
    "guided_choice choice choices": "Use one_of.",
    "guided_grammar ebnf": "Use grammar.",
    "guided_decoding structured_outputs": "Use response_format, regex, grammar or one_of.",
    "functions": "Use tools, in `chat`.",
    "function_call": "Use tool_choice, in `chat`.",
    "enable_thinking think": "Use thinking, in `chat`.",
    "include_reasoning separate_reasoning": "reply.reasoning is always apart: leave it out.",
    "reasoning": "Use reasoning_effort or thinking, in `chat`.",
    "thinking_budget thinking_token_budget": "Use max_thinking_tokens, in `chat`.",
    "system system_prompt instructions": "Begin the messages with {'role': 'system', ...}.",
    "prompt prompts input input_ids prompt_token_ids messages": (
        "Give the input as the call's first argument."
    ),
    "add_generation_prompt": (
        "`chat` always starts the assistant's turn, unless continue_final_message=True."
    ),
    "sampling_params generation_config extra_body options": (
        "Give each option as a keyword of the call, such as temperature=0.7."
    ),
    "stream streamer stream_options": "To stream, call `chat_stream` or `generate_stream`.",
    "model": "An LLM has one model: leave it out.",
    "use_tqdm": "Use progress, an argument of `chat_batch` and `generate_batch`.",
    "progress return_exceptions checkpoint": (
        "It is an argument of `chat_batch` and `generate_batch`, for the whole batch."
    ),
    "batch_size": "A batch paces itself. The setting max_running limits it.",
    "assistant_model num_assistant_tokens prompt_lookup_num_tokens prediction": (
        "Use the setting `speculate` of LLM."
    ),
    "truncation": "truncate_prompt_tokens keeps the prompt's last so many tokens.",
    "lora_request lora_path adapter_name": "Load it with `load_lora`, and give its name as lora.",
    "return_full_text": "reply.text never holds the prompt: leave it out.",
    "pad_token_id bos_token_id attention_mask padding use_cache past_key_values tokenize "
    "detokenize return_dict return_dict_in_generate return_tensors return_token_ids": _NOT_NEEDED,
    "user metadata store service_tier safety_identifier prompt_cache_key extra_headers": (
        "It is for a hosted service: leave it out."
    ),
    "suffix priority verbosity modalities audio web_search_options output_attentions cache_salt "
    "spaces_between_special_tokens begin_suppress_tokens forced_eos_token_id "
    "encoder_repetition_penalty forced_bos_token_id exponential_decay_length_penalty "
    "guidance_scale token_healing watermarking_config dola_layers stop_regex repeat_last_n": _NONE,
    "device device_map dtype quantize backend max_context kv_cache_tokens max_running max_waiting "
    "max_batch_tokens prefix_cache graphs speculate draft_tokens chat_format tokenizer revision "
    "token trust_remote_code gguf_file max_loras mm_processor_kwargs fetch_images": (
        "It is a setting: give it to LLM(...)."
    ),
    "image images image_data multi_modal_data pixel_values": (
        "Put each image in a message's content, as {'type': 'image', 'image': ...}, for `chat`."
    ),
    "max_model_len num_ctx": "Use the setting max_context of LLM.",
}
_SETTINGS = {
    "max_model_len context_length n_ctx num_ctx max_seq_len max_seq_length": "Use max_context.",
    "gpu_memory_utilization mem_fraction_static kv_cache_memory_bytes max_total_tokens "
    "num_gpu_blocks_override": (
        "No memory is set aside: the KV cache grows with need. kv_cache_tokens caps it, in tokens."
    ),
    "max_num_seqs max_running_requests max_batch_size batch_size": "Use max_running.",
    "max_num_batched_tokens chunked_prefill_size max_prefill_tokens n_batch": (
        "Use max_batch_tokens."
    ),
    "enable_prefix_caching": "Use prefix_cache, which is on by default.",
    "disable_radix_cache": "Use prefix_cache=False.",
    "enforce_eager disable_cuda_graph": "graphs=None turns the recording of steps off.",
    "torch_dtype": "Use dtype.",
    "random_seed": "Use seed.",
    "max_queued_requests": "Use max_waiting.",
    "model_path model_name": "Give the model as the first argument.",
    "quantization quantization_config load_in_8bit load_in_4bit": (
        "A quantised checkpoint needs no setting. For another, use quantize='int8' or 'int4'."
    ),
    "kv_cache_dtype": f"{_NONE} The KV cache has the model's dtype.",
    "tensor_parallel_size tp_size tp_plan pipeline_parallel_size pp_size": (
        "There is no tensor or pipeline parallelism. device_map spreads the layers over several "
        "GPUs, for capacity."
    ),
    "data_parallel_size dp_size": f"{_NONE} Load one LLM for each GPU.",
    "n_gpu_layers cpu_offload_gb max_memory offload_folder": "Use device or device_map.",
    "speculative_config speculative_model speculative_algorithm assistant_model draft_model": (
        "Use speculate, such as speculate=DraftModel(name)."
    ),
    "num_speculative_tokens speculative_num_draft_tokens": "Use draft_tokens.",
    "attn_implementation attention_backend": f"{_NONE} The engine has its own attention kernels.",
    "hf_token use_auth_token": "Use token.",
    "cache_dir download_dir": "Set the environment variable HF_HUB_CACHE.",
    "local_files_only": "Set the environment variable HF_HUB_OFFLINE=1.",
    "n_threads num_threads": "Set OMP_NUM_THREADS, or call torch.set_num_threads before loading.",
    "subfolder": "Give that folder's path as the model.",
    "min_pixels max_pixels": "Give it in mm_processor_kwargs.",
    "allowed_local_media_path": "Give an image as a Path, or use fetch_images=True.",
    "tokenizer_path tokenizer_revision tokenizer_mode": "Load the tokenizer, and pass tokenizer=.",
    "hf_overrides rope_scaling rope_theta config": f"{_NONE} Edit config.json in a model's folder.",
    "generation_config override_generation_config sampling_params": (
        "Give sampling options to each call. Their defaults come from generation_config.json."
    ),
    "max_new_tokens max_length": "Give max_tokens to each call. max_context limits the context.",
    "do_sample": "Give a temperature to each call: 0 is greedy.",
    "enable_thinking": "Give thinking to each call of `chat`.",
    "served_model_name": "Use served_name, an argument of `serve_grpc`.",
    "tool_call_parser reasoning_parser": "The format is detected. chat_format overrides it.",
    "enable_lora max_lora_rank lora_paths": "Leave it out: `load_lora` takes any rank.",
    "task runner convert is_embedding": "Leave it out: one LLM has `chat`, `score` and `embed`.",
    "api_key base_url": "The model runs in this process, so there is no server: leave it out.",
    "low_cpu_mem_usage use_safetensors enable_chunked_prefill enable_sleep_mode max_logprobs "
    "enable_auto_tool_choice disable_log_stats swap_space use_cache verbose": _NOT_NEEDED,
    "block_size page_size load_format compilation_config distributed_executor_backend "
    "limit_mm_per_prompt skip_tokenizer_init": _NONE,
}


def unknown_option(name: str, known: Collection[str]) -> InvalidRequestError:
    hint = _listed(name, _OPTIONS) or _nearest(name, known)
    hint = hint or "help(LLM.chat) lists the options."
    return InvalidRequestError(f"Unknown option {name!r}. {hint}")


def unknown_setting(
    name: str, known: Collection[str], options: Collection[str]
) -> InvalidRequestError:
    hint = _listed(name, _SETTINGS)
    if hint is None and name in options:
        hint = f"It is an option of each call, such as llm.chat(..., {name}=...)."
    hint = hint or _nearest(name, known) or "help(LLM) lists the settings."
    return InvalidRequestError(f"Unknown setting {name!r}. {hint}")


def _listed(name: str, hints: Mapping[str, str]) -> str | None:
    return next((hint for names, hint in hints.items() if name in names.split()), None)


def _nearest(name: str, known: Collection[str]) -> str | None:
    nearest = difflib.get_close_matches(str(name), sorted(known), n=1, cutoff=_TYPO_SIMILARITY)
    return f"Did you mean {nearest[0]!r}?" if nearest else None
