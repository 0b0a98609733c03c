"""Commands and shells that hold a claim: starting them, watching them and ending them."""
