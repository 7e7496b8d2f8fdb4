"""The line of a result that names the policy's part in a failure. It is right, or absent.

What the code wrote is only a lead: `complaints` reads it, and the rules in `files`, `network` and `others`
then check it against the plan, the guest (`inside`) and the host (`on_host`). The limits that end a call
need none of this, and have their lines in `calls.limit_hints`.
"""
