"""Comparing an imported graph with an untouched copy of its model."""

import copy
import warnings

import torch
from torch import nn

import graphmod as gm
from tests.support import assert_close, assert_same_state, forward_backward


def imported(model, *args, **options):
    """The graph, and a copy of the model from before. Nothing may stay opaque without the test saying so."""
    reference = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "from_module")
        return gm.from_module(model, *args, **options), reference


def assert_same_seeded_call(graph, reference, *args, tolerance=1e-9, extra=None, **kwargs):
    """Outputs, input gradients, parameter gradients and buffers agree. Only the reference gets `extra` keywords."""
    results = []
    for model, keywords in ((graph, kwargs), (reference, kwargs | (extra or {}))):
        torch.manual_seed(5)
        results.append(forward_backward(model, args, keywords))
    assert type(results[0][0]) is type(results[1][0])
    assert_close(*results, tolerance)
    assert_same_state(graph, reference, tolerance)


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
    return model
