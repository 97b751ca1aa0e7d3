"""Settings: the values that a script chooses, such as a rate, and that a load would overwrite.

A checkpoint records each as the script built it. If a later launch builds the same value, the saved
one is restored, so whatever the loop did to it is kept. If it builds another, the user meant that.

    base                               what an object's settings are, and which differ from a file's
    optimizers, schedulers, averages   how to read and set those of each kind of object
    functions                          the numbers that a function such as `lr_lambda` goes by
    replay, schedules                  where a changed schedule stands at the saved step
    sizes                              a loader's length, on which who wins depends
    settling, report                   who wins in a resume, and the warning that says so
"""
