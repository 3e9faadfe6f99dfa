"""The context role: prefill, draw one token, hand off."""
