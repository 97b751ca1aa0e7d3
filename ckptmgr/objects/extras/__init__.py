"""Extras: the data that training has changed in the registered objects, and no state dict holds.

tracking                   all the objects as the script built them. A manager owns one
members, places            what lies inside a live object, and what is restored by other means
baseline, prints           one object as it was built, and how to tell that a tensor differs
changes, held              what differs from that now, and what a state dict has of it already
keys, records              what a checkpoint has for each change, and which changes it leaves out
encoding, decoding         a live value as plain data, and back
standard                   the same for dates, fractions and the like
state_dicts                functions, objects and excluded keys inside a state dict
gradients, groups          unused gradients, and parameters that an optimizer has gained
putting, inner, buckets    how a value, an inner optimizer and a DDP hook's state go back
attribute_settings         where the script now builds another value than training began from
inner_settings             the same for the optimizers and schedulers inside an object
saving, loading, report    a save, a resume, and the warnings of a resume
"""
