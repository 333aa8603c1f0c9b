"""Shader text, in the `$...$` or the `args.` language, as kernel IR."""
