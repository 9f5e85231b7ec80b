"""Reads and writes the side files of ONE's and MindSpore's tools."""
