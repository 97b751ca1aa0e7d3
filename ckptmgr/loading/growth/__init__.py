"""A model that has grown since its checkpoint: it has new tensors, or more rows in old ones.

Before anything is read, the saved values are made to look as if the grown model had saved them. So
every handler loads them as it loads any others.

    fitting      the whole of that, for a resume
    gains        finds what the objects have gained, and the patterns that name it
    weights      fits modules, averages and containers
    optimizers   fits an optimizer's groups and state
    extras       fits unused gradients, and tensors outside the state dicts
    starts       finds what an optimizer's state is for a new row
    rows         has a saved tensor read into the first rows of a longer one
"""
