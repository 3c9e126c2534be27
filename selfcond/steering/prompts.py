"""Default prompts. They lean towards no topic and no mood, so that any concept can follow them."""

OPENINGS = (
    "Once upon a time",
    "Yesterday morning, my neighbour",
    "The first thing I noticed was",
    "According to a new report,",
    "When she opened the door,",
    "I have been thinking about",
    "Last year, the",
    "He told me that",
    "The article describes",
    "In the end, it was",
    "On Saturday we",
    "People often ask me about",
    "The story begins with",
    "Here is what happened:",
    "Over the past few weeks,",
    "My opinion of it is that",
)

MESSAGES = (
    "Tell me a short story.",
    "What should I do this weekend?",
    "Describe a typical day.",
    "Give me an idea for a blog post.",
    "Tell me an interesting fact.",
    "Write a message to a friend.",
    "What is worth learning about?",
    "Make up a news report.",
    "Describe a place that people visit.",
    "Suggest a topic for a conversation.",
    "Write a short review of something.",
    "Tell me about a well-known person.",
    "How could I spend a free afternoon?",
    "Write the first lines of a diary entry.",
    "Describe a photograph.",
    "Give me some advice.",
)
