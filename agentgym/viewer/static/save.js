// The Save button: the given runs as one file, which opens at the reader's address.

async function savePage(runs, address) {
  const button = $("save");
  const label = button.textContent;
  const names = [...new Set(runs.map((run) => run.name))];
  Object.assign(button, { disabled: true, textContent: "Saving…" });
  try {
    const href = URL.createObjectURL(await startingAt(address, await source.page(names)));
    html("a", { href, download: `${names.length === 1 ? names[0] : "runs"}.html` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    alert(`The page was not saved. ${error.message}`);
  }
  Object.assign(button, { disabled: false, textContent: label });
}

// An address is percent-encoded, so it cannot end the attribute that holds it.
async function startingAt(address, savedPage) {
  const text = await savedPage.text();
  const marked = text.replace("<title>", () => `<meta id="start" content="${address}">\n<title>`);
  return new Blob([marked], { type: "text/html" });
}
