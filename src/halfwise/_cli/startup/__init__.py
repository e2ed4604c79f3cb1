"""The folder that `halfwise run` puts on the PYTHONPATH of child processes. It must hold nothing else."""
