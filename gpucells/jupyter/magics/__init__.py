"""The magics: their options, from typed words to a spec."""
