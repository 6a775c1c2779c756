"""Varied programs in plain PyTorch, each beside stock Inductor: does the backend ever cost?"""
