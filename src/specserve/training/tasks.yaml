# The prompts that a target writes for itself. In a template, {name} is one of `words`, or a text of a
# kind under `written`: an opener that the target continues, as a user's request or as a plain document.
# A text is cut after its last whole sentence, or to what `keep` matches.
tasks:
  chat:
    share: 22
    templates: ["{request}"]
  writing:
    share: 10
    templates: ["{writing}"]
  code:
    share: 7
    templates: ["{code}"]
  maths:
    share: 14
    templates: ["{problem}", "{problem}", "{problem}", "{sum}", "Solve this step by step. {problem}"]
  questions:
    share: 16
    templates: ["{question}", "{query}", "{query}"]
  translation:
    share: 11
    templates:
      - "Translate German to English: {german}"
      - "Translate from German into English: {german}"
      - "Translate this to English:\n{german}"
      - "{german}\n\nWhat does that mean in English?"
  summaries:
    share: 11
    templates:
      - "Summarize: {news}"
      - "Summarize this article in a few sentences.\n\n{news}"
      - "Write a summary of the following story: {news}"
      - "{news}\n\nWhat are the main points?"
      - "Summarize: {passage}"
  passages:
    share: 9
    templates:
      - "{passage}\n{passage}\n{passage}\n{query}"
      - "{passage}\n{passage}\n{query}"
      - "Answer from the text below.\n\n{passage}\n\nQuestion: {about}"
      - "{passage}\n\n{about}"
      - "{passage}\n{passage}\n{about}"
      - "Extract the names, dates and numbers from this text, as {format}.\n\n{passage}"
      - "Rewrite this more simply:\n\n{passage}"

written:
  request:
    as: request
    max_tokens: 80
    openers: [
      What, How, Why, Can you, I, I'm, Explain, Describe, Give me, List, Suggest, Compare, Imagine, Suppose,
      If, Please, Discuss, Which, My, Provide, Create, Consider, Is it, In,
      "Explain how {topic}", "What are the main ideas of {topic}", "How does {topic}", "Describe the role of {topic}",
      "What is the difference between {topic} and", "I am studying {topic}.", "I have a question about {topic}.",
      "Tell me about {topic}", "Discuss the effect of {topic} on", "Give me five tips on {topic}",
      "Pretend you are a {job}.", "Act as a {job} and", "As a {job}, how", "You are a {job}. Your",
      "I am planning a trip to {place}", "Here is a riddle:", "{name} is", "Which of the following",
    ]
  writing:
    as: request
    max_tokens: 64
    openers: [
      "Write a {form}", "Write a {form} about {topic}", "Compose a {form} about", "Draft a {form} for a {job}",
      "Help me write a {form}", "Write a {form} set in {place}", "Rewrite the following sentence", "Edit this paragraph",
    ]
  code:
    as: request
    max_tokens: 80
    openers: [
      "Write a {language} function that", "Write a {language} program to", "Implement a", "How do I use {language} to",
      "Write a function to find", "Given an array of", "Develop a {language} script that", "Here is my {language} code:",
    ]
  problem:
    as: request
    max_tokens: 96
    temperature: 0.9
    keep: (?s).*?\?|.*[.!]
    openers: [
      "{name} has {number} {things}.", "{name} buys {number} {things} for $", "{name} earns ${number}",
      "{name} and {name} have {number} {things} together.", "A shop sells {things} at ${number} each.",
      "There are {number} {things} in", "{name} has twice as many {things} as {name}.", "A {job} works {number} hours",
      "Every day, {name} makes {number} {things}.", "{name} spends {number} minutes", "A train travels {number}",
      "{name} is {number} years older than", "{name} wants to buy {number} {things}.", "In a class of {number} students,",
    ]
  sum:
    as: request
    max_tokens: 48
    openers: [Solve the equation, Find the value of, What is the probability, Calculate the, "If x + {number}", A triangle has]
  question:
    as: request
    max_tokens: 24
    keep: .*?\?|.*
    openers: [
      Who was, Who wrote, Who invented, When did, When was the, Where is, Where does, What is the, Which country,
      How many, What year did, What does, "What is {topic}", "When did {place}", "Who is {name}", "Where in {place}",
    ]
  query:  # as typed into a search box
    as: document
    max_tokens: 14
    keep: '[^?.,\n]*'
    openers: [
      Who played, Who sang the song, Who won the, Who is the, Who wrote the, When did the, When was the first, When does the,
      Where is the, Where was the movie, Where did the, What is the, What was the name of, How many, What is the meaning of,
      who plays, who sings, who was the first, who won the, when did, when was the, where is the, where does, what is the,
      how many, "when did {place}", "what is the {place}", "who was the {job}",
    ]
  german:
    as: document
    max_tokens: 56
    temperature: 0.9
    keep: '.{40,}?[.!?]|.*'
    openers: [
      "{subject} hat am Montag", "{subject} will in diesem Jahr", "{subject} sagte, dass die", "{subject} ist nicht mehr",
      "{subject} wurde nach dem", "{subject} muss sich mit", "{subject} kann auch für die", "{subject} war mit der",
      "Nach Angaben der", "In den letzten Jahren hat sich", "Am Wochenende wurde in", "Es gibt keine", "Wir haben uns",
      "Ich glaube nicht, dass", "Bei einem Unfall auf der", "Auch wenn die", "Seit {year} ist", "Für die meisten Menschen",
    ]
  news:
    as: document
    max_tokens: 900
    temperature: 0.9
    openers: [
      "{place} (AP) -- A {job}", "{place} (Reuters) - The", "Police in {place} said on Tuesday that",
      "A {number}-year-old {job} has been", "{name} {surname}, {number}, was", "Officials in {place} have",
      "The manager of the football club, {name} {surname}, said after the match", "A court in {place} heard yesterday how",
      "A new study on {topic} has found", "A mother from {place} has told how", "President {surname} said Monday",
      "The family of {name} {surname}, who", "The actor {name} {surname} has revealed", "{name} {surname} scored twice as",
    ]
  passage:
    as: document
    max_tokens: 256
    temperature: 0.9
    openers: [
      "{name} {surname} (born {year}) is an American", "{name} {surname} was a {job} who", "The history of {topic}",
      "In {year}, {place}", "{place} is", "The film was released in {year} and stars", "The song was written by {name} {surname} and",
      "The {year} season was the", "The series premiered in {year}", "The Battle of", "In {topic}, the term",
      "The novel, published in {year},", "The population of {place}", "The Act of {year}", "The championship was won by",
    ]

words:
  topic: >-
    physics, quantum mechanics, chemistry, genetics, evolution, astronomy, climate change, geology, medicine, nutrition,
    the immune system, the brain, psychology, philosophy, ethics, religion, economics, inflation, investing, marketing, law,
    democracy, elections, the Roman Empire, the Cold War, World War II, ancient Egypt, the Renaissance, art, architecture, music,
    film, television, literature, poetry, language, education, parenting, friendship, cooking, gardening, travel, football,
    baseball, basketball, chess, video games, fitness, sleep, machine learning, the internet, computer security, databases,
    robotics, electricity, solar power, cars, aviation, space travel, oceans, wildlife, farming, statistics, geometry,
    social media, job interviews, small business, fashion, photography, mythology, public health, engineering, taxes
  place: >-
    London, New York, Paris, Berlin, Tokyo, China, India, Brazil, Canada, Australia, Mexico, Egypt, Nigeria, Russia, Italy,
    Spain, Scotland, Ireland, California, Texas, Florida, Chicago, Washington, Manchester, South Africa, Iran, Syria, Japan,
    Germany, France, England, the United States, Greece, Sweden, Sydney, Los Angeles
  job: >-
    teacher, doctor, nurse, lawyer, farmer, chef, baker, engineer, scientist, detective, pilot, soldier, singer, painter, writer,
    coach, student, driver, manager, politician, journalist, tour guide, therapist, pirate, king, programmer, historian
  name: >-
    John, Mary, James, Sarah, Tom, Emma, David, Lisa, Michael, Anna, Robert, Maria, Ben, Julia, Mark, Kate, Carlos, Priya, Ali,
    Mei, Peter, Laura, Sam, Olivia, George, Rachel, Daniel, Amy, Paul, Grace, Jack, Helen, Tim, Nina, Henry, Jane
  surname: >-
    Smith, Johnson, Williams, Brown, Jones, Miller, Davis, Wilson, Taylor, Clark, Lewis, Walker, Young, King, Scott, Green, Baker,
    Adams, Campbell, Murphy, Garcia, Lee, Khan, Martin, Thompson, Harris, Moore, Evans
  things: >-
    apples, books, marbles, cookies, pencils, tickets, eggs, stickers, shirts, flowers, boxes, coins, chairs, cupcakes, toys,
    bottles of water, oranges, cards, chickens, pizzas, bags of rice, candies, balloons, trees
  number: 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18, 20, 24, 25, 28, 30, 32, 36, 40, 45, 48, 50, 60, 72, 80
  year: 1776, 1848, 1865, 1901, 1914, 1929, 1939, 1945, 1957, 1964, 1969, 1973, 1981, 1986, 1992, 1997, 2003, 2008, 2012, 2016, 2018
  form: >-
    short story, poem, blog post, formal email, letter, speech, product description, review, dialogue, persuasive essay, headline,
    cover letter, song, news report, lesson plan, paragraph, script, travel guide
  language: Python, Python, Python, Python, JavaScript, Java, C++, SQL, Bash, HTML
  about: >-
    What is this text about?, Who is mentioned here?, When did this happen?, Where did it take place?, Why is this important?,
    What is said about its history?, What happened first?, What are the key facts?
  format: a list, a table, JSON, CSV
  subject: >-
    Die Regierung, Der Präsident, Die Polizei, Das Unternehmen, Die Stadt, Der Trainer, Die Mannschaft, Ein Sprecher, Die Schule,
    Der Bürgermeister, Die Familie, Das Gericht, Die Bank, Der Verein, Eine junge Frau, Der Minister, Die Gemeinde, Er, Sie
