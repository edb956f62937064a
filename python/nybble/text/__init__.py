"""Conversations to tokens, by a checkpoint's tokenizer and chat template."""
