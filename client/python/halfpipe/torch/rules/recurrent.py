"""LSTM, GRU and plain recurrent layers, as loops over time."""

from halfpipe.torch import views
from halfpipe.torch.rules.helpers import helper
from halfpipe.torch.rules.registry import Call, refuse_if, rule
from halfpipe.torch.terms import Operand, Term, call

helper("""
# `inputs` is [time, batch, gates], already multiplied by the input weights.
def recur(cell, inputs, w, bias, h, c, backwards):
    outputs = []
    for x in inputs[::-1] if backwards else inputs:
        state = astype(h, w.dtype) @ w.T + bias
        if cell == "lstm":
            i, f, g, o = split(x + state, 4, axis=-1)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
        elif cell == "gru":
            (xr, xz, xn), (hr, hz, hn) = split(x, 3, axis=-1), split(state, 3, axis=-1)
            n = tanh(xn + sigmoid(xr + hr) * hn)
            h = n + sigmoid(xz + hz) * (h - n)
        else:
            h = tanh(x + state) if cell == "rnn_tanh" else relu(x + state)
        outputs.append(f32(h))
    return stack(outputs[::-1] if backwards else outputs), f32(h), f32(c)
""")


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input halfpipe.recurrent")
def recurrent(
    op: Call,
    x: Term,
    hx: Term | list[Term],
    params: list[Term],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    cell: str = "",
) -> list[Term]:
    refuse_if(train and dropout > 0, "it is in training mode; call .eval() on the model")
    states = hx if isinstance(hx, list) else [hx]
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    refuse_if(len(params) != num_layers * directions * each, "it has a projection")
    x = views.swap(x, 0, 1) if batch_first else x
    runs: list[list[Term]] = []
    for _ in range(num_layers):
        for direction in range(directions):
            n = len(runs)
            w_input, w_state, *biases = params[n * each : (n + 1) * each]
            inputs = call("@", *op.factors(x, views.swap(w_input, 0, 1)))
            inputs = inputs + biases[0] if biases else inputs
            h, c = (views.along(state, 0, n) for state in (states[0], states[-1]))
            bias: Operand = biases[1] if biases else 0
            arguments = cell or op.name, inputs, w_state, bias, h, c, bool(direction)
            run = Term("recur", arguments, "f32")
            runs.append([call("item", run, i) for i in range(3)])
        x = views.concat([run[0] for run in runs[-directions:]], -1)
    finals = [Term("stack", ([run[1 + i] for run in runs],), "f32") for i in range(len(states))]
    return [views.transpose(x, [1, 0, 2]) if batch_first else x, *finals]
