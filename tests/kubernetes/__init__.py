"""Tests on a real control plane. Files named check_*.py run only in the session `kubernetes`."""
