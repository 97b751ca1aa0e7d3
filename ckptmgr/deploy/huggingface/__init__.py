"""A folder that `from_pretrained` opens, from a live model or from a checkpoint alone.

Either gives a `Servable`: a description and some weights. One writer streams that into files.
"""
