"""The encoder and decoder stacks that `t5` and `m2m_100` share."""
