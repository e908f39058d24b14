"""Calibration: its text, running that through one layer at a time, and the Hessians that it yields."""
