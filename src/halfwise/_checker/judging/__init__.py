"""Stage 3: after a mode's run, decide which anomalies did harm, and explain exceptions and lost updates."""
