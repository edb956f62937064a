"""Jobs that train a loaded model, and the primitives for a loop of your own."""
