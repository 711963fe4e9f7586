"""Built-in text for calibrating and measuring. All of it is synthetic: a language model wrote it."""

# The model continues these as documents.
OPENINGS = (
    "The history of the city begins in",
    "Abstract. We study the",
    "def parse(",
    "Breaking news:",
    "It was nearly midnight when she",
    "Ingredients:\n- 2 cups",
    "In 1874, the",
    "Theorem 2. Let",
    "The album was released in",
    "Patients with chronic",
    "SELECT customer_id,",
    "Dear Ms. Okafor,",
    "The species is found in",
    "Problem: A train travels",
    "The court held that",
    "El gobierno anunció",
    "In the final minutes of the match,",
    "#include <stdio.h>",
    "Shares of the company fell",
    "He was born in",
    "The battle began at dawn on",
    "| Year | Population |",
    '"I never asked for this," said',
    "Photosynthesis is",
    "The film received",
    "Step 1. Remove the",
    "Philosophers have long argued",
    "La ville se trouve",
    "The storm made landfall",
    "Question: Maria has 48",
    "The cathedral was built",
    "I bought this last month and",
)

# The model answers these through its chat template.
QUESTIONS = (
    "How do vaccines work?",
    "Write a Python function that merges two sorted lists.",
    "A shirt costs $24 after a 20% discount. What did it cost before? Show your steps.",
    "Tell me a story about a lighthouse keeper.",
    "Plan a three-day trip to Lisbon.",
    "What caused the First World War?",
    "Write an email asking my landlord to fix the heating.",
    "Explain inflation to a ten-year-old.",
    "Solve 3x + 7 = 31 and check the answer.",
    "Compare cats and dogs as pets.",
    "Write a poem about autumn rain.",
    "My laptop will not turn on. What should I try?",
    "Give me a recipe for lentil soup.",
    "Translate into German, and explain the grammar: Where is the nearest station?",
    "Describe the planets of the solar system.",
    "I feel nervous before exams. Any advice?",
    "Write a JSON record for a library book, and describe each field.",
    "Sam reads 15 pages a day for 12 days, then 20 a day for 6 days. How many pages is that?",
    "Summarize the plot of Hamlet.",
    "What are the arguments for and against nuclear power?",
    "How does a hash table handle collisions?",
    "List the rules of basketball.",
    "Write a short biography of Marie Curie.",
    "How should I start saving for retirement?",
    "Why do earthquakes happen?",
    "Write a dialogue between a waiter and a customer.",
    "A tank holds 360 litres and drains 8 litres a minute. When is it a third full?",
    "Write a shell script that renames all the photos in a folder.",
    "What makes jazz different from classical music?",
    "Suggest a weekly exercise plan for a beginner.",
    "How does a bill become a law?",
    "Write an advertisement for a folding bicycle.",
)

# Prose, a story, arithmetic and code, for the report.
MEASURING_TEXT = """\
A canal lock lifts a boat from one level of water to another without any pump. The boat enters a chamber, the gates \
close behind it, and a keeper opens small doors called paddles in the upper gates. Water runs in under its own weight \
until the chamber stands as high as the canal above, and only then can the upper gates be pushed open. Each passage \
sends a chamber of water downhill, so the highest stretch of a canal must be fed from a reservoir. In dry summers, \
boats were often made to wait and go through in pairs.

Tomas had missed the last bus, and the walk home took him past the bakery where his grandmother used to work. A light \
was on at the back. He knocked, not expecting much, and a young man with flour on his sleeves opened the door.
"We don't open until six," the man said.
"I know. I only wanted to see whether the old oven is still there."
The man looked at him for a moment, then stepped aside. "It takes four hours to heat," he said. "Everyone tells me to \
replace it. Come in, and mind the step."

A school orders 14 boxes of pencils, with 36 pencils in each box. It keeps 84 pencils for the office and shares the \
rest equally among 12 classes. How many does each class get? There are 14 * 36 = 504 pencils in all. After the office \
takes its share, 504 - 84 = 420 remain. Each class therefore gets 420 / 12 = 35 pencils.

The following function counts how often each word appears in a file, and returns the most common ones.

def most_common_words(path, count=10):
    totals = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                totals[word] = totals.get(word, 0) + 1
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)[:count]

To repot a houseplant, water it the day before, so that the roots slide out in one piece. Choose a pot only slightly \
wider than the old one, and make sure that it has a hole in the bottom. Loosen any roots that have begun to circle, \
set the plant at the same depth as before, and fill the gap with fresh compost. Keep it out of direct sun for a week. \
A few yellow leaves are normal, but soft, dark stems mean that the soil is too wet.

The town council voted on Tuesday to close the old bridge to cars for eighteen months while its supports are repaired. \
Shop owners on the east bank said that they had not been consulted, and warned that some businesses would not survive \
the loss of passing trade. An engineer told the meeting that cracks found in March had widened faster than expected. \
People on foot and on bicycles will still be able to cross, and a free bus will run every twenty minutes.

Sound travels through air as a wave of pressure, at roughly 340 metres a second. Light is almost a million times \
faster, which is why a flash of lightning arrives well before its thunder. Counting the seconds between the two and \
dividing by three gives the distance to the storm in kilometres. In water, where the molecules are packed much more \
closely, sound moves more than four times as fast, and the low calls of some whales carry across entire seas.

Thank you for your message about the delayed order. I am sorry that the parcel did not arrive on the date we promised. \
It left our warehouse on Friday, but the courier could not read the label and sent it back to us. We have posted a \
replacement this morning and refunded the cost of delivery. Please let me know if it has not reached you by the end \
of the week, and I will look into it myself.
"""
