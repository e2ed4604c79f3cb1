"""Stage 2: in a mode's run, repeat each operator in float32 and record what goes wrong there."""
