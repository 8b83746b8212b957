// A message's pictures. Each is fetched when it comes into sight, and a click enlarges it.

const PICTURE_HEIGHT = 260;
const SMALLEST_PICTURE_SIDE = 64;

const picturesInSight = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    if (!isIntersecting) continue;
    picturesInSight.unobserve(target);
    target.load();
  }
});

// A node is `blind` if the agent could not see, and read the picture's note.
function pictureBlock({ name, size, note }, { run, blind }) {
  const [width, height] = size;
  const label = `${width} × ${height}`;
  const scale = Math.min(PICTURE_HEIGHT / height, Math.max(1, SMALLEST_PICTURE_SIDE / Math.max(width, height)));
  // Its room is set aside at once, so that the transcript does not move when it arrives.
  const style = { width: `${width * scale}px`, aspectRatio: `${width} / ${height}` };
  const image = html("img", { "aria-label": `A picture of ${label} pixels`, style });
  const button = html("button", { title: "Enlarge", onclick: () => image.src && enlarge(image.src, size) }, image);
  const caption = html("span", { class: "muted" }, label, blind && ` · The agent cannot see, and read: ${note}`);
  image.load = async () => {
    try {
      image.src = await source.image(run, name);
    } catch (error) {
      button.replaceWith(html("div", { class: "note" }, `The picture cannot be shown. ${error.message}`));
    }
  };
  picturesInSight.observe(image);
  return html("div", { class: "picture" }, button, caption);
}

// A small picture grows by a whole factor to fill the window. A large one keeps its own size, and scrolls.
function enlarge(url, [width, height]) {
  const scale = Math.max(1, Math.floor(0.9 * Math.min(innerWidth / width, innerHeight / height)));
  const alt = `A picture of ${width} × ${height} pixels`;
  put($("enlarged"), html("img", { src: url, alt, width: width * scale, height: height * scale }));
  $("enlarged").showModal();
}
$("enlarged").onclick = () => $("enlarged").close();

// The line breaks beside a picture would be empty lines, since it has a line to itself.
function partsWithPictures(parts, node) {
  return parts.map((part) => (typeof part === "string" ? part.replace(/^\n/, "") : pictureBlock(part, node)));
}

// The text as the model saw it, with a count for each run of a picture's placeholder, and then the pictures.
function rawWithPictures(node) {
  const repeated = ({ token, count }) => html("span", { class: "repeated" }, `${token} × ${count}`);
  const pictures = node.messages.flatMap((message) => message.parts ?? []).filter((part) => typeof part !== "string");
  return [
    node.text.map((piece) => (typeof piece === "string" ? piece : repeated(piece))),
    pictures.map((picture) => pictureBlock(picture, node)),
  ];
}
