"""Between text and tokens: templates, tokenising, stop strings, reasoning, tool calls and grammars."""
