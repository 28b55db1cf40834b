"""Tensor and pipeline parallelism: one model on several processes, its ranks.

The layers are divided among stages, and the ranks of a stage each hold some of every layer's heads and MLP columns
(Shoeybi and others, 2019). The last stage also has the embedding and the head. Its first rank is the leader, which
alone schedules and samples. So a step goes round: from the leader to the first stage, and through the stages back.
"""
