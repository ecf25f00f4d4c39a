"""All that `resume` needs: the replay's chunks, each written once, and the small rest."""
