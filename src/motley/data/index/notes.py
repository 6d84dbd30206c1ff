"""What indexing counts in a file, for its summary and its warnings."""

# Reasons to leave a sample out that are no fault of the data.
TOO_LONG = "too long"
CUT_AWAY = "no answer left after truncation"
UNSUPERVISED = "nothing supervised"
UNDESIRABLE = "marked undesirable"
NO_MEDIUM = "a text without a medium"
HARMLESS = (TOO_LONG, CUT_AWAY, UNSUPERVISED, UNDESIRABLE, NO_MEDIUM)

# Counts of rows or samples.
TRUNCATED = "truncated"
CAPTIONS = "captions"
EMPTY = "empty answers"
UNTITLED = "no caption column"
WIDE = "with wide images"
QUESTIONS_TO_LEARN = "asking to learn a question"
RENDERED = "rendered chats"
ENDED = "ending in the end token"
HIDDEN_TOOLS = "with tools that the template leaves out"
ROWS = "rows"

# Counts of turns.
DROPPED_THOUGHTS = "earlier thoughts dropped"
SWITCHED_OFF_THOUGHTS = "last thoughts dropped"
DROPPED_REMARKS = "texts dropped beside calls"

LOST_TOKENS = "supervised tokens lost"

# Counts of the rows that have a column, whose name follows.
COLUMN = "column "
UNREAD_COLUMN = "unread column "
