"""Adapters for training frameworks. Each imports its framework, and nothing else imports them."""
