"""Atomic writes, settings and record parsing, the JIT decorators and the Hub client. None of it knows chess."""
