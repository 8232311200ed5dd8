"""Inference backends. Each turns a Plan into a Runtime; `choose` picks one."""
