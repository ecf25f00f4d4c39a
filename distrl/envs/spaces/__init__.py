"""The codec: an env's spaces as the flat arrays that everything else sees, and the way back."""
