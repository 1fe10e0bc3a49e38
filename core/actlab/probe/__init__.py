"""Turns passes of any module into frames, for watching, inspecting and tasks alike."""
