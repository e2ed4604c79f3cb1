"""One direction of one recurrent layer: a product and one fused pass over the gates for each step of time.

The sequence is packed, as rows: `sizes[t]` of them for step t, which belong to the first `sizes[t]` items.
The *carry* is the state that passes from step to step without a product: an LSTM's cell state, or a GRU's
hidden state. It and its gradient stay in float32 from the first step to the last. A plain RNN's has no width.
"""
