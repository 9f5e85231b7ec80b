"""Holds general helpers that know nothing about models."""
