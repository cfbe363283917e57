"""The few operators that an accelerator must supply and no CPU kernel can stand in for."""

import torch


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(hidden_gates, hidden_bias) + _biased(input_gates, input_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, _no_workspace(cell)


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_update + hidden_update).sigmoid() + new, _no_workspace(new)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _no_workspace(like):
    # Only CUDA's fused backward reads a cell's last result. Here autograd differentiates the formulas.
    return like.new_empty(0)


def can_swap_data(tensor, other):
    return all(each.layout == torch.strided and each.device.type in ("cpu", "sim") for each in (tensor, other))


def register_kernels():
    """Register the kernels, which last as long as the returned library does."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", gru_cell, key)
        # Otherwise Module.to() makes new Parameters, which unties shared weights.
        library.impl("_has_compatible_shallow_copy_type", can_swap_data, key)
    # torch's own zero tensor has no memory, and a CPU kernel would read through its null pointer.
    library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")
    return library
