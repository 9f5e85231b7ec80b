"""The side files of ONE's and MindSpore's tools."""
