"""The `torch.ops.halfwise` operators: each one's schema, checks, derivatives and public function."""
