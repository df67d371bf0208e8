"""The forms that a layer's weight comes in, and how each reaches compiled code.

`formats` has one class for each, `inputs` turns a block's weights into the inputs of its code, and
`narrowing` makes the fp8 that a user can ask for.
"""
