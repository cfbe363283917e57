"""What a call does, found on tensors that hold no data: its shapes, its operators, and the state that it relies on."""
