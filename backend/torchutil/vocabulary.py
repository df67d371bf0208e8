"""The parts of torch that a traced block may use, by the names that they have inside torch."""

#: All their functions and classes are traced, or compute on plain values.
MODULES = """
    torch._C._fft torch._C._linalg torch._C._nn torch._C._special torch._tensor
    torch.amp.autocast_mode torch.autograd.function torch.autograd.grad_mode torch.autograd.profiler
    torch.cuda.amp.autocast_mode torch.functional torch.nn.attention torch.nn.functional
    torch.nn.parameter torch.nn.utils.rnn torch.utils.checkpoint
"""
#: These answer from the precision flags, the machine, or the conditions for any compiled code.
NAMES = {
    "torch": """
        _assert _check are_deterministic_algorithms_enabled get_autocast_gpu_dtype
        get_default_dtype is_autocast_enabled is_grad_enabled is_tensor sym_float sym_int sym_max
        sym_min
    """,
    "torch._C": "_SDPAParams _SDPBackend",
    "torch._jit_internal": "boolean_dispatch.<locals>.fn is_scripting",
    "torch.backends.cuda": """
        _SDPAParams can_use_cudnn_attention can_use_efficient_attention can_use_flash_attention
    """,
    "torch.compiler": "is_compiling is_dynamo_compiling is_exporting",
    "torch.cuda": "get_device_capability get_device_properties is_available is_bf16_supported",
    "torch.jit._trace": "is_tracing",
    "torch.onnx": "is_in_onnx_export",
}
#: How the names of its built-in operators begin, and the modules of registered ones.
BUILT_IN = "_VariableFunctionsClass.", "TensorBase."
REGISTERED = "torch._ops", "torch._library.custom_ops"
