"""Which of the reference's weights, calls, tensors and draws goes with which of the candidate's."""
