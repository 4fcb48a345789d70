"""OpenQASM 2 and 3. One reader, with a step budget, handles both versions."""
