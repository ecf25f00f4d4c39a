"""Games of several players, as an actor's rows and as an evaluation's episodes."""
