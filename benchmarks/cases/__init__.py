"""Diagnosis cases whose verdicts are known, and the script that makes them."""
