"""The stages of experiment=llm that come before its solver."""
