"""Guesses at a sequence's next tokens, so that one step can check several.

A guess is kept only if it equals the token that is drawn anyway, so drafting never changes an answer.
"""
