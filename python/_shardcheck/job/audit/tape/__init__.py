"""The tape: a record of the job's forward, which is differentiated to check the job's gradients.

All ranks' forwards together compute one function of the optimizer's tensors, and the gradients that
the optimizer gets must be that function's derivative.

`recorder` is a dispatch mode that turns each `aten` op and collective into one of the `entries`.
Their operands are views of `memory`, not tensors, so views, `.data` and flat buffers need no rules.
`cuts` decides where gradients stop. Only the values that cross from one block of the model to the
next are kept. After a backward, `reverse` goes through the entries from last to first, while
`values` recomputes one block at a time. It gives each op the derivative that autograd has for that
op alone, and each of the `collectives` its true adjoint, whatever the job's own backward did.

Every adjoint is computed twice: in float32 or wider, and with the job's own rounding. The distance
between the two is the measured noise, from which the command derives its tolerances.
"""
