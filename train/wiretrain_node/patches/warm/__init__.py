"""Workers that have imported torch before their attempt begins. Each is a real `python -u script.py`."""
