"""The parts of the Map page, a phase diagram over two settings."""
