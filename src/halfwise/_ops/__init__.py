"""The `torch.ops.halfwise` operators: one file for each, with its schema, derivatives and public function."""
