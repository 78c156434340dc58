# Chat logs in plain text, other than those with `DATE TIME - Name: text`. Each value is a regular expression.
# `sign` is looked for in the first lines. `start` matches the first line of a message. Where it has no group
# `speaker`, the next line is the speaker. A line under `other_lines` is left out, and a message ends at `extras`,
# and a conversation at `next_chat`.
logs:
  Discord:
    sign: \A={20,}\nGuild:.*
    start: '\[\d[^\[\]]{8,30}\] (?P<speaker>.*?)(?: \(pinned\))?'
    extras: \{(?:Attachments|Embed|Reactions|Stickers)\}|={20,}
    export: Discord
  iMessage:
    sign: \A[A-Z][a-z]{2} \d\d?, \d{4} +\d\d?:\d\d:\d\d\s[AP]M
    start: '[A-Z][a-z]{2} \d\d?, \d{4} +\d\d?:\d\d:\d\d\s[AP]M(?: \(.*\))?'
    other_lines: "[A-Z][a-z]{2} \\d\\d?, \\d{4} +\\d\\d?:\\d\\d:\\d\\d\\s[AP]M [^(].*|\
      \\s*(?:This message (?:responded to an earlier message|was deleted from the conversation)[.!]|\
      Sent with \\w[\\w ]*|Edited \\d.{1,40} later: .*|\\S*/\\S*[Aa]ttachments/.*|attachments/.*)"
    extras: ' *(?:Tapbacks|Reactions):| +[A-Z][a-z]{2} \d\d?, \d{4} .*'  # An indented reply comes again in its turn.
  LINE:
    sign: \A\[LINE\]
    start: (?:[午上下][前後午])?\d\d?:\d\d(?:\s?[AP]M)?\t(?:(?P<speaker>[^\t]*)\t)?(?P<text>.*)
    other_lines: '(?:\w{2,3}\.?, )?\d{1,4}[/.]\d\d?[/.]\d{1,4} ?(?:[(（]\w{1,3}[)）]|\w+day)?'
    quoted: true
  KakaoTalk:
    sign: '(?m)^\[[^\]\n]{1,40}\] \[(?:오[전후] )?\d\d?:\d\d(?: [AP]M)?\]'
    start: '\[(?P<speaker>[^\]]{1,40})\] \[(?:오[전후] )?\d\d?:\d\d(?: [AP]M)?\] (?P<text>.*)'
    other_lines: -{10,} .* -{10,}
  WeChat or QQ:
    sign: (?m)^\d{4}-\d\d-\d\d \d\d?:\d\d:\d\d [^:\n]{1,40}\n(?!\d{4}-)[^\n]+\n+\d{4}-\d\d-\d\d \d\d?:\d\d:\d\d [^:\n]{1,40}$
    start: \d{4}-\d\d-\d\d \d\d?:\d\d:\d\d (?P<speaker>[^:]{1,40})
    next_chat: ={20,}

# Whole messages that a program wrote, in the languages in which they are known.
notices:
  - This message was deleted|You deleted this message|Missed (?:group )?(?:voice|video) call|Waiting for this message
  - Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Verpasster (?:Sprach|Video)anruf
  - Se eliminó este mensaje|Este mensaje fue eliminado|Eliminaste este mensaje|(?:Videol|L)lamada (?:de voz )?perdida
  - Ce message a été supprimé|Vous avez supprimé ce message|Appel (?:vocal|vidéo) manqué
  - Mensagem apagada|Es[st]a mensagem foi apagada|Você apagou es[st]a mensagem|Chamada de (?:voz|vídeo) perdida
  - Questo messaggio è stato eliminato|Hai eliminato questo messaggio|Chiamata vocale persa|Videochiamata persa
  - Dit bericht is verwijderd|(?:U|Je) (?:hebt|heeft) dit bericht verwijderd|Gemiste (?:spraak|video-?)oproep
  - Данное сообщение удалено|Вы удалили данное сообщение|Пропущенный (?:аудио|видео)звонок
  - Bu mesaj silindi|Bu mesajı sildiniz|Cevapsız (?:sesli|görüntülü) arama
  - Pesan ini (?:telah )?dihapus|Anda (?:telah )?menghapus pesan ini|Panggilan (?:suara|video) tak terjawab
  - Ta wiadomość została usunięta|Nieodebrane połączenie (?:głosowe|wideo)
  - تم حذف هذه الرسالة|यह मैसेज डिलीट कर दिया गया|此消息已删除|此訊息已刪除|このメッセージは削除されました|삭제된 메시지입니다
  - ☎ .{1,40}|.{1,40} (?:unsent a message|がメッセージの送信を取り消しました)|.{0,40}撤回了一条消息
  - (?:Loved|Liked|Disliked|Laughed at|Emphasized|Questioned) (?:“.*”|an image)
# Part of the words in <…> after a message that was edited.
edited: edited|bearbeitet|edit[oóa]|modifi[éc]|bewerkt|изменен|düzenlendi|diedit|edytowan|تعديل|编辑|編輯|編集
