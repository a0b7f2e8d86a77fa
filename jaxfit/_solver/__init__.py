"""What every solver shares: compilation, iteration, implicit differentiation and sampling."""
